"""The span processor, which runs inside the application."""
