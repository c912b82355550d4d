"""The command line: arguments, dispatch and exit statuses."""
