"""`predict --map`: a scene's answers as a picture, a GeoTIFF or GeoJSON."""
