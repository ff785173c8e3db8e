"""The receiver's face to senders: who may send what, over gRPC and HTTP, as far as the spool."""
