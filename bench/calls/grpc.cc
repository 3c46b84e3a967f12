// grpc tcp|unix SIZE DEPTH SECONDS does what ours.c does, with gRPC's unary calls. It takes their
// quickest form: completion queues, one thread at each end, and bytes with no protobuf.
#include <err.h>
#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>

struct Served {
    grpc::GenericServerContext context;
    grpc::GenericServerAsyncReaderWriter stream{&context};
    grpc::ByteBuffer body;
    int step = 0;
};

static void serve(std::string address, int out)
{
    grpc::AsyncGenericService service;
    grpc::ServerBuilder builder;
    int port = 0;
    builder.AddListeningPort(address, grpc::InsecureServerCredentials(), &port);
    builder.RegisterAsyncGenericService(&service);
    auto queue = builder.AddCompletionQueue();
    auto server = builder.BuildAndStart();
    auto expect = [&] {
        auto *next = new Served;
        service.RequestCall(&next->context, &next->stream, queue.get(), queue.get(), next);
    };
    for (int i = 0; i < 64; i++)
        expect();
    dprintf(out, "%d", port);
    void *tag;
    for (bool ok; queue->Next(&tag, &ok);) {
        auto *call = static_cast<Served *>(tag);
        if (ok && call->step == 0) {
            expect();
            call->stream.Read(&call->body, call);
        } else if (ok && call->step == 1) {
            call->stream.WriteAndFinish(call->body, {}, grpc::Status::OK, call);
        } else {
            delete call;
            continue;
        }
        call->step++;
    }
}

struct Call {
    grpc::ClientContext context;
    std::unique_ptr<grpc::GenericClientAsyncResponseReader> reader;
    grpc::ByteBuffer reply;
    grpc::Status status;
};

int main(int argc, char **argv)
{
    if (argc != 5)
        errx(2, "usage: grpc tcp|unix SIZE DEPTH SECONDS");
    bool tcp = *argv[1] == 't';
    std::string name = "unix-abstract:grpc-" + std::to_string(getpid());
    char port[16] = "";
    int ready[2];
    pid_t server = pipe(ready) ? -1 : fork();
    if (!server) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        serve(tcp ? "127.0.0.1:0" : name, ready[1]);
    }
    if (server < 0 || close(ready[1]) || read(ready[0], port, sizeof port - 1) <= 0)
        errx(1, "the server has not started");
    grpc::ChannelArguments direct;
    direct.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    grpc::GenericStub stub(grpc::CreateCustomChannel(tcp ? std::string("127.0.0.1:") + port : name,
                                                     grpc::InsecureChannelCredentials(), direct));
    grpc::CompletionQueue queue;
    grpc::Slice slice(std::string(std::stoul(argv[2]), 'v'));
    grpc::ByteBuffer body(&slice, 1);
    auto start = [&] {
        auto *call = new Call;
        call->context.set_deadline(std::chrono::system_clock::now() + std::chrono::seconds(10));
        call->reader = stub.PrepareUnaryCall(&call->context, "/bench/Echo", body, &queue);
        call->reader->StartCall();
        call->reader->Finish(&call->reply, &call->status, call);
    };
    for (int i = std::stoi(argv[3]); i--;)
        start();
    double rate = 0;
    for (double seconds : {std::stod(argv[4]) / 5, std::stod(argv[4])}) {
        auto began = std::chrono::steady_clock::now();
        std::chrono::duration<double> took{};
        for (long count = 1; took.count() < seconds; count++) {
            void *tag;
            bool ok;
            queue.Next(&tag, &ok);
            std::unique_ptr<Call> call(static_cast<Call *>(tag));
            if (!call->status.ok() || call->reply.Length() != slice.size())
                errx(1, "a call has failed: %s", call->status.error_message().c_str());
            start();
            took = std::chrono::steady_clock::now() - began;
            rate = count / took.count();
        }
    }
    printf("%f\n", rate);
    fflush(stdout);
    kill(server, SIGKILL);
    _exit(waitpid(server, nullptr, 0) != server);
}
