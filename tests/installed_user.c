/* What install.sh builds against the installed library. */
#include <verbline/verbline.h>

#include <stdio.h>

int main(void)
{
    struct vbl_loop_options options = VBL_INIT(options, .spin_us = VBL_OFF);
    vbl_loop *loop;
    if (vbl_loop_open(&loop, &options) < 0)
        return 1;
    vbl_loop_close(loop);
    return puts(vbl_version()) < 0;
}
