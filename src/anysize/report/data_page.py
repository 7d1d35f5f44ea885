from anysize.report.html import write_data_report as write_data_report  # MOVED
