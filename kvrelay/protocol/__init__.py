"""What the parts say to each other: messages, directory records, errors and addresses."""
