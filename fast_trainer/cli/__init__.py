"""The command line. Each command has one file, which parses arguments and prints results."""
