from anysize.io.source import MAX_PIXELS as MAX_PIXELS  # MOVED
from anysize.io.source import check_fits as check_fits  # MOVED
from anysize.io.source import report_read_errors

decoding = report_read_errors  # MOVED
