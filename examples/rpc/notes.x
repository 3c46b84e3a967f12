/* A server that keeps one note. */

const TITLE_MAX = 255;

struct note {
    string title<TITLE_MAX>;
    opaque text<>;
    unsigned int author; /* the server fills in the uid of AUTH_SYS */
};

struct receipt {
    unsigned int size;
    unsigned hyper checksum;
};

program NOTES {
    version NOTES_1 {
        receipt PUT_NOTE(note) = 1;
        note GET_NOTE(void) = 2;
    } = 1;
} = 0x20007471;
