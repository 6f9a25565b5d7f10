"""What is refused, or disclosed, before a test is scored."""
