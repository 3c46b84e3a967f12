/* A user of the two protocol libraries, in both C11 and C++17. */
#include <verbline/9p.h>
#include <verbline/rpc.h>

int main(void)
{
    vbl_loop *loop;
    vbl_rpc *rpc;
    if (vbl_loop_open(&loop, NULL) || vbl_rpc_open(loop, &rpc))
        return 1;
    vbl_rpc_close(rpc);
    vbl_loop_close(loop);
    return !vbl_9p_is_standard("tcp://localhost") || !xdr_void();
}
