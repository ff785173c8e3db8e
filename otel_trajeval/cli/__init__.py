"""The trajeval command, one module per subcommand: the only code that prints or exits."""
