"""How configuration files are read, and how databases are opened, sealed and erased."""
