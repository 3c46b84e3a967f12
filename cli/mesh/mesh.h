/* verbline mesh
 *
 *   mesh.c   who measures whom, and when      card.c   where a rank listens
 *   probe.c  both ends of one measurement     row.c    one rank's results
 *   judge.c  which pairs are marked           show.c   the report
 *
 * Each rank listens on a free port on every address, or on loopback if all ranks are on one host
 * that has no RDMA. It accepts only diallers that show this job's random token.
 *
 * N ranks take about 2N steps. A step measures the median half round trip of 64 bytes, and the
 * bandwidth of 256 KiB messages, for --time each. At most 2N pairs that look slow are measured
 * again, one at a time, and the better figure stands.
 *
 * A step may take --timeout for each address of a rank and five times more, and five times
 * --time. That is about 30 s with one address, and all ranks must start within that time. */
#ifndef CLI_MESH_H
#define CLI_MESH_H

#include "../session.h"
#include "launcher.h"

#define MS ((uint64_t)1000000)
#define MESH_ADDRESSES 16
#define MESH_TEXT 320
#define MESH_REASON (2 * MESH_TEXT + 32)

/* What a rank tells the others about itself. */
struct card {
    char host[72];
    char boot[40];  /* tells hosts of one name apart */
    char token[40]; /* a dialler shows it, and so that it is of this job */
    unsigned paths;
    int error; /* from listening */
    char why_not_listening[MESH_TEXT], why_not_shm[MESH_TEXT], why_not_rdma[MESH_TEXT];
    unsigned address_count;
    char addresses[MESH_ADDRESSES][VBL_ADDRESS_MAX];
};

struct figures {
    enum vbl_path_kind path; /* 0 if the pair failed */
    uint32_t reason_at;      /* in its row */
    double p50_us, mib_per_s;
};

/* What a rank found by dialling each of the others. Their reasons follow, each text once. */
struct row {
    size_t size; /* with those */
    struct figures to[];
};

struct pair {
    unsigned from, to;
};

struct mesh {
    struct session *session;
    struct launcher launcher;
    bool names_path; /* the address has a scheme, so nothing can fall back */
    int time_ms;
    struct card card;
    struct card **cards;
    unsigned likeliest;      /* the place in a card of the address that worked last */
    unsigned offered;        /* the paths that any rank has */
    unsigned most_addresses; /* on any card so far */
    struct row *row;

    /* Rank 0's. */
    struct row **rows;
    struct figures typical[VBL_TCP + 1][2]; /* by path, and whether on one host */
};

/* card.c */
/* Listens, and fills mesh->card. A failure is for the card to tell. */
void card_make(struct mesh *mesh);
bool card_is_sound(const struct card *card, size_t size);
bool on_one_host(const struct mesh *mesh, struct pair pair);

/* probe.c */
/* Handles an event that is of no measurement of ours. */
void probe_serve(struct mesh *mesh, const struct vbl_event *event);
/* `reason` is why the pair failed, or fell back, or else "". */
struct figures probe(struct mesh *mesh, unsigned to, char reason[MESH_REASON]);

/* The time after which a probe gives up, however it is going. */
uint64_t probe_limit_ms(const struct mesh *mesh);
/* Whether the rank takes a connection. If not, `reason` is why. */
bool probe_answers(struct mesh *mesh, unsigned to, char reason[MESH_REASON]);

/* row.c. The first two fail for want of memory. */
struct row *row_new(unsigned ranks);
bool row_set(struct row **row, unsigned ranks, unsigned to, struct figures figures,
             const char *reason);
bool row_is_sound(const struct row *row, size_t size, unsigned ranks);

static inline const struct figures *figures_of(const struct mesh *mesh, struct pair pair)
{
    return &mesh->rows[pair.from]->to[pair.to];
}

/* judge.c */
enum { MARK_FAILED = 1, MARK_FELL_BACK = 2, MARK_LATENCY = 4, MARK_BANDWIDTH = 8 };
#define MARK_SLOW (MARK_LATENCY | MARK_BANDWIDTH)

/* Sets mesh->typical from the rows. Fails for want of memory. */
bool judge_prepare(struct mesh *mesh);
unsigned judge(const struct mesh *mesh, struct pair pair);
/* Why the pair has these marks. */
void judge_explain(const struct mesh *mesh, struct pair pair, unsigned marks, char *to,
                   size_t size);

/* show.c. Returns the exit status. */
int mesh_show(const struct mesh *mesh);

#endif
