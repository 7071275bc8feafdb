# The S3 server that the tests keep checkpoints on.
name: lockstep-s3
channels: [conda-forge, nodefaults]
dependencies:
  - seaweedfs=4.18
