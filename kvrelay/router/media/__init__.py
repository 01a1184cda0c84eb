"""From the images, video and audio in a request to the pieces that nodes encode."""
