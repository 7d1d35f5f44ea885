from anysize.formats.coco import encode_rle

run_length_code = encode_rle  # MOVED
