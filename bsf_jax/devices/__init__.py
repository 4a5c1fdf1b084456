"""The devices and the processes of a job: how they start, agree, and share arrays."""
