/* Standard error, written so that it holds nobody up. As in writer.h, that takes a thread. */
#ifndef CLI_LOG_H
#define CLI_LOG_H

/* Queues the text, or counts it as dropped if the queue is full. Any thread may call it. */
void log_write(const char *text);

/* Before the process ends: waits briefly for what is queued. */
void log_finish(void);

#endif
