"""Between text and token ids: the tokenizer, the chat template, incremental detokenization and stops."""
