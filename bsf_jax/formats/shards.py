"""What a store and a folder of codes have in common: numbered shards of rows, and the text of those rows."""

from collections.abc import Iterator
from pathlib import Path

from bsf_jax.errors import BsfError
from bsf_jax.formats import documents, files, paths, tensor_header

VOCABULARY = "vocabulary.json"


class ShardedFolder:
    """A folder that one command fills a shard at a time. The same command again writes only the missing shards."""

    command: str  # which writes such a folder
    shard_prefix: str
    folder: Path
    num_shards: int  # once it is finished

    def shard_path(self, shard: int) -> Path:
        """Returns the file of a shard."""
        return self.folder / f"{self.shard_prefix}-{shard:06d}.safetensors"

    def unwritten_shards(self) -> list[int]:
        """Returns the shards that are missing or truncated. In a bucket, an object that is listed is whole."""
        present = set(paths.names_in(self.folder))

        def is_written(path: Path) -> bool:
            return path.name in present and (paths.is_remote(path) or tensor_header.is_whole(path))

        return [shard for shard in range(self.num_shards) if not is_written(self.shard_path(shard))]

    def check_complete(self) -> None:
        """Raises a `BsfError` unless every shard is whole."""
        if unwritten := self.unwritten_shards():
            raise BsfError(
                f"{self.folder} has {len(unwritten)} of {self.num_shards} shards missing or truncated, the first being "
                f"{self.shard_path(unwritten[0]).name}. Run the same `{self.command}` command again to finish it."
            )

    def documents(self) -> Iterator[documents.Document]:
        """Yields the documents in the order of their ids."""
        return (stored.document for stored in documents.read_all(self.folder))

    def vocabulary(self) -> list[str]:
        """Returns the text of each token id."""
        return files.read_json(self.folder / VOCABULARY)
