"""The messages between a job's supervisor and the agents on its nodes.

| The supervisor sends | Each agent answers | Meaning                                                            |
|----------------------|--------------------|--------------------------------------------------------------------|
|                      | hello              | The agent has started, with these digests of its code.             |
| inspect              | node_info          | Here is the job. Which devices, libraries and files are there?     |
| probe                | probed             | At which of its addresses can the first node be reached?           |
| start                | ended, then done   | Start the workers. `done` is left out if they have failed.         |
| stop                 |                    | Have the workers save and end.                                     |
| abort                |                    | End them at once.                                                  |
| discard              |                    | Abort, and remove the run's folder if the run never began.         |

At any time an agent may also send `failure`, or `log` with new lines of a log. Each side gives itself the message
`closed` when the other is gone.
"""
