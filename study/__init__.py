"""What is asked and when. The interface is the `patchstudy` command; nothing here is public API."""
