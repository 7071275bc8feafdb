"""What the tests of faults need: daemons that restart, hosts, disks and an S3 server."""
