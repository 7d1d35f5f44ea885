"""Reading and writing images, text and other files, in bounded memory."""
