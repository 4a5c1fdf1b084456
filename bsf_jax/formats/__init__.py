"""Files on disk: the text and arrays that users bring, and the stores and dictionaries that we write."""
