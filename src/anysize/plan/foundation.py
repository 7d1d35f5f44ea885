from anysize.plan.rules.foundation import choose_view_count as choose_view_count  # MOVED
from anysize.plan.rules.foundation import is_foundation as is_foundation  # MOVED
