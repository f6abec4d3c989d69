"""The constants of provisioning. Times are in seconds."""

MINUTE, HOUR, DAY = 60.0, 3600.0, 86400.0

# How many allocations
DEFAULT_POOL_NODES = 32
MOST_JOBS = 1000
MOST_SMALL_JOBS = 32  # that one pool keeps waiting in the queue
MOST_BACKFILL_JOBS = 16
NOT_WORTH_A_NODE = 5.0  # of work left for the nodes that we have
VERDICT_SECONDS = 20.0  # for which an allocation on a paused node is kept
YIELD_AFTER = 5.0  # an idle allocation makes way for one of ours that is pending

# How large
AGENT_MB = 128
SIZE_STEP, SIZE_STEP_FOR_SHARED_GPUS = 4, 2  # a job takes a whole GPU however few tasks share it, so those step finely
STUCK_AFTER = 1.5  # pending for room, after which a smaller job is asked for
STUCK_UNEXPLAINED_AFTER = 10.0  # the same, where the scheduler gives no reason
SURVEY_HOLDS_FOR = 15.0  # after which only the queue says which nodes are free
MOST_SIZES_IN_A_JOB = 256  # more than a node holds at once
MOST_SIZES_TRIED = 32  # for a pool's next job. The others wait their turn
LEAST_GAIN = 2  # times the slots, for which a job that counts as a whole node is traded for a larger one
FIRST_TRADE_PAUSE, LONGEST_TRADE_PAUSE = 30.0, HOUR  # since each may lose a place in the queue

# How long
LONG_TASK = HOUR  # from which a task gets a job of its own
USUAL_WALLTIME, LONGEST_WALLTIME, LONGEST_STANDBY = 4 * HOUR, 7 * DAY, DAY  # that are asked for unbidden
START_AND_STOP = 60.0  # added to a task's `time`
TASKS_PER_ALLOCATION = 2  # that a pool's job has time for at least
TIME_MARGIN = 1.1
LEAST_WHILE_UNKNOWN = 120.0
OVER_A_SUCCESS = 2  # times the stage's longest
OVER_A_CUT = 10  # times as long as an attempt had run when its job ended, so that few are cut
GRACES_WORTH_A_JOB, GRACES_AT_LEAST = 10, 3  # for a task with a checkpoint
BEFORE_MAINTENANCE = 0.9  # of the time until then, which leaves the rest for queueing
SOONER_BY, LATER_BY = 3.0, 70.0  # a granted end that is worth telling an agent; limits are rounded up to minutes

# Refusals
FIRST_PAUSE, LONGEST_PAUSE = 1.0, 60.0  # before asking again
JITTER = (0.7, 1.3)
# For which a refusal must last, once the run is under way: in words that we know, and in others.
KNOWN_REFUSAL_LASTS, UNKNOWN_REFUSAL_LASTS = 15.0, 120.0
FIRST_DOUBT, DOUBT_GROWTH = MINUTE, 8  # for how long a limit that was guessed from unknown words is believed
REFUSALS_TO_DROP_A_FEATURE = 2  # such as arrays, where the same job without it was then taken
QUOTA_PAUSE = 30.0
QUOTA_FREES_AFTER = 1.5  # from the end of one of our jobs
AVOID_LOST_NODE = 300.0  # until the scheduler has noticed for itself

# Polling the queue
POLL_WHILE_WELL, POLL_WHILE_IN_DOUBT = 30.0, 4.0
BETWEEN_EARLY_POLLS = 10.0  # at least, for news that is not pressing
PACE_EVERY = 0.5  # between decisions on how often to poll
FRESH_BEATS, DOUBTFUL_BEATS = 2, 3
POLLS_TO_BE_MISSING = 2
START_SECONDS = 100.0  # beyond `lost_after`, for a running job's agent to speak
PROLOG_SECONDS = HOUR  # in its place, where a job counts as running while the site's prolog does

# Failover
SHORT_GAP = 2.0  # between jobs, which is not worth a standby
LEAST_STAY, LEAST_STAY_WHILE_IDLE = 30.0, 3.0  # of a coordinator in a job whose agent has left
