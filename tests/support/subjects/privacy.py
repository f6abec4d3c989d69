"""What the tests of privacy share between layers."""

SECRET = "hunter2-token"
