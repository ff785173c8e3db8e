"""The OTLP receiver: both protocols, the spool, the workers and forwarding."""
