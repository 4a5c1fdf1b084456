"""The templates that `bsf launch` fills in, and a Dockerfile."""
