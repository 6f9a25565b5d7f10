"""Results on minimal pairs as sentences, tables and figures."""
