#include "stranger.h"

#include <fcntl.h>
#include <rdma/rdma_cma.h>
#include <sys/epoll.h>
#include <unistd.h>

#define SOCKET_FLAGS (SOCK_NONBLOCK | SOCK_CLOEXEC)
#define DEPTH 64
#define RECEIVE_SIZE 8192
#define PRIVATE_DATA_MOST 56
#define SETTLE_MS 10
#define LINGER_MS 12000

static void nap(int ms)
{
    int fd = epoll_create1(EPOLL_CLOEXEC);
    epoll_wait(fd, &(struct epoll_event){0}, 1, ms);
    close(fd);
}

static struct sockaddr_in listener_address(void)
{
    return (struct sockaddr_in){.sin_family = AF_INET,
                                .sin_port = htobe16(PORT),
                                .sin_addr.s_addr = htobe32(0xc6336401)}; /* LISTENER_IP */
}

static struct vbl_span next_piece(struct vbl_span *pieces)
{
    if (!pieces->size)
        return *pieces;
    struct vbl_span piece = {pieces->data + 1, VBL_MIN(pieces->data[0], pieces->size - 1)};
    vbl_span_skip(pieces, 1 + piece.size);
    return piece;
}

/* An empty piece is a pause. */
static void talk_tcp(int fd, const struct script *script)
{
    uint8_t heard[RECEIVE_SIZE];
    for (struct vbl_span pieces = script->pieces; pieces.size;) {
        struct vbl_span piece = next_piece(&pieces);
        send(fd, piece.data, piece.size, MSG_NOSIGNAL);
        nap(piece.size ? 1 : 300);
        while (recv(fd, heard, sizeof heard, 0) > 0)
            ;
    }
    nap(script->lingers ? LINGER_MS : SETTLE_MS);
    close(fd);
}

void *stranger_dials_tcp(void *script)
{
    struct sockaddr_in address = listener_address();
    nap(SETTLE_MS);
    int fd = socket(AF_INET, SOCK_STREAM | SOCKET_FLAGS, 0);
    (void)connect(fd, (struct sockaddr *)&address, sizeof address);
    nap(SETTLE_MS);
    talk_tcp(fd, script);
    return NULL;
}

void *stranger_listens_tcp(void *script)
{
    struct sockaddr_in address = listener_address();
    int door = socket(AF_INET, SOCK_STREAM | SOCKET_FLAGS, 0);
    (void)bind(door, (struct sockaddr *)&address, sizeof address);
    listen(door, 1);
    nap(2 * SETTLE_MS);
    talk_tcp(accept4(door, NULL, NULL, SOCKET_FLAGS), script);
    close(door);
    return NULL;
}

static bool next_event_is(struct rdma_event_channel *channel, enum rdma_cm_event_type type)
{
    struct rdma_cm_event *event;
    nap(SETTLE_MS);
    if (rdma_get_cm_event(channel, &event))
        return false;
    bool is = event->event == type;
    rdma_ack_cm_event(event);
    return is;
}

/* The receives share one buffer, which nobody reads. */
static void talk_rdma(struct rdma_cm_id *id, struct ibv_mr *region, struct vbl_span pieces)
{
    struct ibv_sge buffer = {(uintptr_t)region->addr, RECEIVE_SIZE, region->lkey};
    struct ibv_recv_wr receive = {.sg_list = &buffer, .num_sge = 1}, *no_receive;
    for (int i = 0; i < DEPTH / 8; i++)
        ibv_post_recv(id->qp, &receive, &no_receive);
    for (int i = 0; i < DEPTH && pieces.size; i++) {
        struct vbl_span piece = next_piece(&pieces);
        struct ibv_sge part = {(uintptr_t)piece.data, (uint32_t)piece.size, 0};
        struct ibv_send_wr *no_send, send = {.sg_list = &part,
                                             .num_sge = 1,
                                             .opcode = IBV_WR_SEND,
                                             .send_flags = IBV_SEND_INLINE};
        ibv_post_send(id->qp, &send, &no_send);
        nap(1);
    }
}

/* Nothing is freed: its process is killed. */
void *stranger_dials_rdma(void *script)
{
    uint8_t buffer[RECEIVE_SIZE];
    struct vbl_span pieces = ((struct script *)script)->pieces, data = next_piece(&pieces);
    struct sockaddr_in address = listener_address();
    struct rdma_event_channel *channel = rdma_create_event_channel();
    struct rdma_cm_id *id;
    fcntl(channel->fd, F_SETFL, O_NONBLOCK);
    rdma_create_id(channel, &id, NULL, RDMA_PS_TCP);
    rdma_resolve_addr(id, NULL, (struct sockaddr *)&address, SETTLE_MS);
    next_event_is(channel, RDMA_CM_EVENT_ADDR_RESOLVED);
    rdma_resolve_route(id, SETTLE_MS);
    next_event_is(channel, RDMA_CM_EVENT_ROUTE_RESOLVED);

    id->verbs = ibv_open_device(id->verbs->device);
    struct ibv_pd *pd = ibv_alloc_pd(id->verbs);
    struct ibv_cq *cq = ibv_create_cq(id->verbs, 2 * DEPTH, NULL, NULL, 0);
    rdma_create_qp(id, pd,
                   &(struct ibv_qp_init_attr){.send_cq = cq,
                                              .recv_cq = cq,
                                              .cap = {DEPTH, DEPTH, 1, 1, UINT8_MAX},
                                              .qp_type = IBV_QPT_RC});
    rdma_connect(id, &(struct rdma_conn_param){
                         .private_data = data.data,
                         .private_data_len = (uint8_t)VBL_MIN(data.size, PRIVATE_DATA_MOST),
                         .responder_resources = 1,
                     });
    if (next_event_is(channel, RDMA_CM_EVENT_ESTABLISHED))
        talk_rdma(id, ibv_reg_mr(pd, buffer, sizeof buffer, IBV_ACCESS_LOCAL_WRITE), pieces);
    nap(((struct script *)script)->lingers ? LINGER_MS : SETTLE_MS);
    return NULL;
}
