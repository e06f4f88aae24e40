"""These checks find damage in JPEG files, alike for every back end."""
