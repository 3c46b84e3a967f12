#include "run/letter.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#include "base/system.h"

union control {
    struct cmsghdr head;
    char bytes[CMSG_SPACE(sizeof(struct ucred)) + CMSG_SPACE(2 * sizeof(int))];
};

struct letter_address letter_address(const char *format, ...)
{
    struct letter_address address = {.name.sun_family = AF_UNIX};
    char *text = address.name.sun_path + 1;
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof address.name.sun_path - 1, format, arguments);
    va_end(arguments);
    address.size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + strlen(text));
    return address;
}

int letter_box(const struct letter_address *address)
{
    int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0 || bind(fd, (const struct sockaddr *)&address->name, address->size))
        return vbl_close_failed(fd, -errno);
    return fd;
}

int letter_send(int socket, const struct letter *letter)
{
    union control control = {.bytes = {0}};
    struct msghdr message = {.msg_iov = &(struct iovec){letter->data, letter->size},
                             .msg_iovlen = 1};
    if (letter->fds[0] >= 0) {
        control.head = (struct cmsghdr){CMSG_LEN(sizeof letter->fds), SOL_SOCKET, SCM_RIGHTS};
        memcpy(CMSG_DATA(&control.head), letter->fds, sizeof letter->fds);
        message.msg_control = &control;
        message.msg_controllen = CMSG_SPACE(sizeof letter->fds);
    }
    return sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL) < 0 ? -errno : 0;
}

int letter_post(const struct letter_address *address, const struct letter *letter)
{
    int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0 || connect(fd, (const struct sockaddr *)&address->name, address->size))
        return vbl_close_failed(fd, -errno);
    int code = letter_send(fd, letter);
    close(fd);
    return code;
}

static void take_descriptors(struct letter *letter, const struct cmsghdr *head)
{
    size_t count = (head->cmsg_len - CMSG_LEN(0)) / sizeof(int);
    for (size_t i = 0; i < count; i++) {
        int fd;
        memcpy(&fd, CMSG_DATA(head) + i * sizeof fd, sizeof fd);
        if (count == VBL_COUNT(letter->fds))
            letter->fds[i] = fd;
        else
            close(fd);
    }
}

int letter_receive(int socket, struct letter *letter, int flags)
{
    union control control;
    struct msghdr message = {.msg_iov = &(struct iovec){letter->data, letter->size},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof control};
    *letter = (struct letter){.data = letter->data, .fds = {-1, -1}};
    ssize_t size = recvmsg(socket, &message, flags | MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (size < 0)
        return -errno;
    letter->size = (size_t)size;
    for (struct cmsghdr *head = CMSG_FIRSTHDR(&message); head; head = CMSG_NXTHDR(&message, head)) {
        if (head->cmsg_type == SCM_RIGHTS)
            take_descriptors(letter, head);
        else if (head->cmsg_type == SCM_CREDENTIALS)
            memcpy(&letter->sender, CMSG_DATA(head), sizeof letter->sender);
    }
    return 0;
}

void letter_close(struct letter *letter)
{
    for (size_t i = 0; i < VBL_COUNT(letter->fds); i++)
        letter->fds[i] = vbl_close_failed(letter->fds[i], -1);
}
