"""One monitored run, with no framework in it: its schedule, history, warnings and files."""
