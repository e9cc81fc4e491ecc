"""Places on a disk, in S3 and on the Hugging Face hub, and the rules for what is written there."""
