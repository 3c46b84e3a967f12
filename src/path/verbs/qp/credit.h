/* The word that each SEND starts with: the receives newly granted to the peer, and flags. */
#pragma once

#define HEADER_SIZE 4
#define GRANT_MASK 0xffffU
#define GRANT_ONLY (1U << 16)   /* costs the token */
#define TOKEN (1U << 17)        /* gives the peer's token back */
#define WANTS_CREDIT (1U << 18) /* more is waiting: grant all you can */
#define SURPLUS (1U << 19)      /* empty, to use up a credit: a posted receive cannot be recalled */
