"""The DAP draft that twocoins implements, and the constants that depend on it."""

DAP_DRAFT = 9
INPUT_SHARE_LABEL = b"dap-%02d input share" % DAP_DRAFT
AGGREGATE_SHARE_LABEL = b"dap-%02d aggregate share" % DAP_DRAFT
PROBLEM_TYPE_PREFIX = "urn:ietf:params:ppm:dap:error:"
