"""From files of text to a fair sample of documents, tokenized once and kept in a cache."""
