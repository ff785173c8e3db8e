"""The span type, its OTLP codecs, and how spans are gathered, annotated and sent."""
