"""The layout of a pass's metadata: one int64 array that the host writes and the kernels read.

It has a header, then a record for each row, then ancestor paths, then attention work items.
"""

from forerun.backends.paged_storage import PAGE_SIZE

ITEM_COUNT, ITEM_OFFSET = range(HEADER_SIZE := 2)

(
    TOKEN,
    SLOT,
    POSITION,
    PAGE_TABLE,  # address of the sequence's page addresses; 0 in a padding row
    USES_LONG_ROPE,
    FIRST_PARTIAL,  # the row's attention results, which are merged in order
    PARTIAL_COUNT,
    PATH_OFFSET,  # slots of the row and of its ancestors whose slot differs from their position
    # A row that only the device knows has these. See `DeviceRows`.
    TOKEN_ADDRESS,
    DISTANCES_ADDRESS,
    DISTANCE_COUNT,
    FIRST_DISTANCE_SLOT,
) = range(ROW_SIZE := 12)

# An item attends from a tile of queries to a range of positions, once for each KV head.
(
    FIRST_QUERY,  # row * group size + index among the KV head's queries
    QUERY_COUNT,
    START,
    END,
    PARTIAL_INDEX,
    PATH_START,  # position of the first entry of the row's path; 0 if no position needs a path
) = range(ITEM_SIZE := 6)

KEY_BLOCK_SIZE = PAGE_SIZE
MAX_PATH_LENGTH = 64
MAX_DISTANCE_COUNT = 512
# Attention is split at fixed positions: multiples of MIN_SPLIT_SIZE with at most five significant
# bits. That gives 32 splits up to 4,096 positions, and 16 more for each doubling.
MIN_SPLIT_SIZE = 128
SPLIT_GROWTH = 32
