"""The native API, which is SGLang's: `/generate`, `/encode`, tokenizing, sessions and server information."""
