"""Between text and token ids: tokenizing, chat templates and streamed decoding."""
