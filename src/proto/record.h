/* A stream is a row of records: a word with a message's size and then the message, or a mark. */
#pragma once

#include <stddef.h>

#define VBL_RECORD_HEAD ((size_t)4)
#define VBL_RECORD_END 0x80000001U   /* no more messages */
#define VBL_RECORD_CLOSE 0x80000002U /* and none are read any more */
#define VBL_RECORD_WORK 0x80000003U  /* raw RDMA only, and never sent: a vbl_work follows */
#define VBL_MESSAGE_MAX ((size_t)1 << 30)
