"""What has been seen of a study's families, and what that means for its stamp."""
