"""The soak: minutes of mixed traffic through the official OpenAI client, with the server's device memory watched."""
