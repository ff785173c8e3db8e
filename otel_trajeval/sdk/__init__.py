"""What runs inside the user's application: the span processor, the Guard and the record helpers."""
