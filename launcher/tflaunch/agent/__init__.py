"""The process that owns one host. It needs only the standard library, and listens on no port."""
