/* A stream is a sequence of records. Each is a size word followed by a message, or a mark. */
#pragma once

#include <stddef.h>

#define VBL_RECORD_HEAD ((size_t)4)
#define VBL_RECORD_END 0x80000001U   /* No more messages follow. */
#define VBL_RECORD_CLOSE 0x80000002U /* No more follow, and no more are read. */
#define VBL_RECORD_WORK 0x80000003U  /* A vbl_work follows. Only raw RDMA uses it, locally. */
#define VBL_MESSAGE_MAX ((size_t)1 << 30)
