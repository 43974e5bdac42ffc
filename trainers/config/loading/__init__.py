"""The way from a command line and YAML files to a typed Config."""
