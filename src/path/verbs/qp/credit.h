/* Each SEND starts with a word that has the receives newly granted to the peer, and flags. */
#pragma once

#define HEADER_SIZE 4
#define GRANT_MASK 0xffffU
#define GRANT_ONLY (1U << 16)   /* The SEND costs the token. */
#define TOKEN (1U << 17)        /* It gives the peer's token back. */
#define WANTS_CREDIT (1U << 18) /* More is waiting, so the peer should grant all it can. */
#define SURPLUS (1U << 19) /* It is empty and uses up a credit, as no receive can be recalled. */
