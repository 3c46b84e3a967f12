/* The tests' program. */

/* A call carries the pattern of `seed`, and asks for `count` bytes of the next seed's. */
struct blob {
    unsigned int seed;
    unsigned int count;
    opaque data<>;
    unsigned int tail; /* ~seed, so that a misplaced item shows */
};

union step switch (bool has_blob) {
case TRUE: blob given;
case FALSE: unsigned int number;
};

typedef step steps<>;

struct view {
    unsigned int tally;
    int uid; /* -1 without AUTH_SYS */
    string local<>;
    string remote<>;
    string netid<>;
};

program PROBE {
    version PROBE_2 {
        blob SWAP_MARKED(blob) = 1;
        blob SWAP_PLAIN(blob) = 2;
        blob SWAP_AT_GATE(blob) = 3; /* marked; waits until the test opens the gate */
        void TALLY(blob) = 4;        /* never answered; the seed must be the count so far */
        view LOOK(void) = 5;
        unsigned int ANSWER_LATER(void) = 6;
        void ANSWER_NOW(void) = 7;
        void HANG_UP(void) = 8;
        void QUIT(void) = 9;
    } = 2;
} = 0x20007472;
