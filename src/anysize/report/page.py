from anysize.report.html import write_evaluation_report as write_evaluation_report  # MOVED
from anysize.report.html import write_run_report as write_run_report  # MOVED
