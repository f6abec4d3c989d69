"""From an order to a command line: the variables, the folder and the script that a task starts with."""
